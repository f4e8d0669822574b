# Every key: fairseq-train --optimizer stepfuse_adafactor --help
_name: stepfuse_adafactor
clip_threshold: 1.0
weight_decay: 0.0
