"""The model files of libffm and xLearn."""
