# Every key: fairseq-train --optimizer auto --help
_name: auto
weight_decay: 0.0
