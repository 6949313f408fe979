# MXFP4 by GPTQ, with the most sensitive layers in 8 bits, at 5 bits per weight
scheme: mxfp4
bits: 5
calibration: default
# The recipe saved in the output has the layers that were chosen, in place of `bits`.
