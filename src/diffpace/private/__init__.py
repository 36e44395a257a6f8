"""Every use of a private name of another library, one file a library, so that an upgrade has one place to look."""
