name: Hardware report
description: Tell us how ds_xpu does on your Intel GPU. A run that works is as useful as one that fails.
title: "[hardware] "
body:
  - type: markdown
    attributes:
      value: |
        The report masks the tokens and passwords that it recognises. Your own logs are not masked,
        so read whatever you paste.
  - type: input
    id: gpus
    attributes:
      label: GPUs
      description: The model, how many on each node, and how many nodes.
      placeholder: 2 x Arc Pro B60, one node
    validations:
      required: true
  - type: dropdown
    id: outcome
    attributes:
      label: Outcome
      options:
        - The self-test passes and training works
        - The self-test passes, and I have not trained yet
        - The self-test passes, and training fails, hangs or is slow
        - The self-test fails
    validations:
      required: true
  - type: textarea
    id: selftest
    attributes:
      label: Self-test
      description: >-
        The whole output of `ds_xpu_report --version; uname -r; ds_xpu_report --selftest`, run as the
        same user and in the same container or job as your training.
      render: text
    validations:
      required: true
  - type: input
    id: system
    attributes:
      label: System
      description: The Linux release, and any container, WSL, conda or scheduler.
      placeholder: Ubuntu 24.04, in Docker
    validations:
      required: true
  - type: textarea
    id: job
    attributes:
      label: Job
      description: If you trained, the command, the model, the DeepSpeed config and the time of a step.
      render: text
  - type: textarea
    id: failure
    attributes:
      label: Failure
      description: >-
        If it failed, the output of `ds_xpu_report explain LOG` and the end of the log. If you found
        the cause, say which it was, and whether `explain` listed it.
      render: text
