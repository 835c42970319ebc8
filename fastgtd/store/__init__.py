"""Results on disk. The parts are the record; the manifest and the four tables can be made again from them."""
