"""What passes between coordinator and site, and the kits that let it."""
