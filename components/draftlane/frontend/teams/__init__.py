"""Shares a fleet between teams: who asks, what they may use, and whose request goes next."""
