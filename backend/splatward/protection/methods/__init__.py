"""The protection methods: `baked`, which is the default, and those of the AdLift paper."""
