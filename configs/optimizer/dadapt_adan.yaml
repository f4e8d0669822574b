# Every key: fairseq-train --optimizer dadapt_adan --help
_name: dadapt_adan
growth_rate: 1.05  # unlimited by default, which lets d leap on a transformer
weight_decay: 0.02
