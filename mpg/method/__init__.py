"""The training method: the losses and filters of CPCM, MPG and CW-BASS v2, and the network."""
