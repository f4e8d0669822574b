# Every key: fairseq-train --optimizer prodigy_schedulefree --help
_name: prodigy_schedulefree
betas: [0.9, 0.99]
d_coef: 1.0
weight_decay: 0.0
