"""One durable run for each row of a DataFrame. A batch keeps no state of its own: the runs are all there is."""
