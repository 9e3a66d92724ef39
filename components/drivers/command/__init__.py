"""The driver of the arms that a lab's own trainer trains, as jobs that rlscale starts and stops."""
