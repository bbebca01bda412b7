"""The paper's experiments. They import only szmod's public names and `write_atomically`."""
