"""The magics and what they show. They only parse, call and display: all else is there in plain Python."""
