"""Jobs on hosts with limited links, whose workers are killed and replaced."""
