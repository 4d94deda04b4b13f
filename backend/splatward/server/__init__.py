"""The server: a socket loop that always answers, an asset store on disk, and a queue of jobs for one worker."""
