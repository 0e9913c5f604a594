"""What travels on the wire: messages, events, commands, errors and subjects. No I/O."""
