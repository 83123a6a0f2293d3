"""A pytest plugin that runs a sample of the tests. CI shifts the sample by the commit, so every test gets its turn."""


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run only every Nth test")
    parser.addoption("--shift", type=int, default=0, metavar="K", help="start that sample at the Kth test, modulo N")


def pytest_collection_modifyitems(config, items):
    every = config.getoption("every")
    items[:] = items[config.getoption("shift") % every :: every]
