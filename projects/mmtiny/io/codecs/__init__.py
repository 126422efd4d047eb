"""Image and video codecs. `image_reader.CODECS` lists the image codecs, and imports each on first use."""
