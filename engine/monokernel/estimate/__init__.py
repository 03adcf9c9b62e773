"""The calculator: how fast a model would decode on a card, from config.json alone."""
