"""Turn options, a project's defaults and the submitter's surroundings into a `JobSpec`."""
