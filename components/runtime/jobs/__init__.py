"""Jobs that run a lab's own trainer up to a checkpoint, and that outlive the run which started them."""
