"""Multi-centre results: a site's exported file, and the pooling of several such files."""
