"""The review of masks by a person: the page, its images and the saved decisions."""
