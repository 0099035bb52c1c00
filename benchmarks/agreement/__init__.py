"""Do the published presets give the losses and gradients that other people's programs give?"""
