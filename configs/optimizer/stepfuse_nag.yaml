# Every key: fairseq-train --optimizer stepfuse_nag --help
_name: stepfuse_nag
momentum: 0.99
weight_decay: 0.0
