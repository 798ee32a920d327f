"""Error against time: what each sparse kernel gives up for its speed."""
