"""Each test gets namespaces of its own, whose state is printed if it fails."""

import kube
import pytest


def pytest_collection_modifyitems(items):
    """These take longest, and at the end no other test would be left to use the cores."""
    items.sort(key=lambda item: item.path.name != "test_torch.py")


@pytest.fixture
def new_namespace(request):
    made, failures = [], request.session.testsfailed

    def new():
        made.append(kube.new_namespace())
        return made[-1]

    yield new
    for namespace in made:
        if request.session.testsfailed > failures:
            namespace.report()
            print(kube.SYSTEM.kubectl("logs", kube.OPERATOR, "--tail=40", "--ignore-errors"))
        namespace.delete()


@pytest.fixture
def ns(new_namespace):
    return new_namespace()
