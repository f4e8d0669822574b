# Every key: fairseq-train --optimizer prodigy --help
_name: prodigy
safeguard_warmup: true  # the recipes warm up
weight_decay: 0.0
