"""One `run`, from specs to finished run folders: session → launch → job_runner."""
