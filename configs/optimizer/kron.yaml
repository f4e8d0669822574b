# Every key: fairseq-train --optimizer kron --help
_name: kron
momentum: 0.9
weight_decay: 0.0
