"""The Jinja templates. As a package, they are part of the wheel."""
