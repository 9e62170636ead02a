"""Ray's side of bundles: what it does for one actor call is done here for each request."""
