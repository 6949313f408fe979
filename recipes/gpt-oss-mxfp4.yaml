# A bf16 fine-tune of gpt-oss, back to the MXFP4 format of the original release
scheme: mxfp4
format: mxfp4  # it holds one scheme for all layers
# Add --calibration with text like the fine-tune's, to round by GPTQ.
