# Every key: fairseq-train --optimizer stepfuse_adam --help
_name: stepfuse_adam
adam_betas: [0.9, 0.98]
weight_decay: 0.0
