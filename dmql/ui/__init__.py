"""The browser front end: a local server, and the page that is built from `frontend/`."""
