"""Guards give every probe of a sweep the conditions that its base call had."""
