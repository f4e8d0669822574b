# @package _global_
optimization:
  lr: [1.0]
lr_scheduler:
  _name: fixed
