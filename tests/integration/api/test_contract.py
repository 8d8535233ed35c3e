from fedprompt.api.contract import test_method_keeps_the_contract  # noqa: F401
