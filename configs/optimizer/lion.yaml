# Every key: fairseq-train --optimizer lion --help
_name: lion
betas: [0.9, 0.99]
weight_decay: 0.0
