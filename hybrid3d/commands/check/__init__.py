"""`hybrid3d check`: tries a job's input, without its model's weights or a GPU."""
