"""The node's side: volumes, what they hold, and the state folder."""
