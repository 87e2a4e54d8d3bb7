"""What control and its workers share: a channel, its messages, and memory."""
