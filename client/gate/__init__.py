"""The one way in and out of a site: its policy, approvals, earlier releases and audit log."""
