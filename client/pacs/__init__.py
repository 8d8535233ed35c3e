"""DICOMweb: fetching what a table names, and sending results back. It needs the extra `pacs`."""
