# MXFP4 weights and activations in all MLPs, and FP8 attention, like AMD's MXFP4-AttnFP8 releases
scheme: mxfp4-a4
dense: mxfp4-a4
format: quark
modules:
  attention: fp8-channel
