import pytest

from tests.contexts.programs import Program, run


@pytest.mark.slow
def test_a_grid_search_runs_on_the_cluster_and_gives_what_one_process_gives(yard):
    source = """
        import joblib
        from sklearn.datasets import load_iris
        from sklearn.model_selection import GridSearchCV
        from sklearn.svm import SVC

        def score(model, x, y):
            note("workers", os.environ.get("TASKYARD_WORKER"))
            return model.score(x, y)

        def search(n_jobs):
            grid = GridSearchCV(SVC(), {"C": [0.01, 1, 100], "gamma": [0.01, 1]}, cv=3, scoring=score, n_jobs=n_jobs)
            return grid.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"].tolist()

        alone = search(1)
        with joblib.parallel_config(backend="taskyard"):
            tell(alone, search(-1))
    """
    alone, spread = run(yard, source)
    assert alone == spread and len(set(alone)) > 1
    assert yard.lines("workers") == ["None"] * 18 + ["w"] * 18


@pytest.mark.parametrize("imports", ["joblib, taskyard", "taskyard, joblib"])
def test_the_backend_is_known_by_name_in_either_order_of_imports(yard, imports):
    source = """
        where = joblib.Parallel(backend="taskyard")(joblib.delayed(os.getenv)("TASKYARD_WORKER") for _ in range(3))
        print(json.dumps(where))
    """
    assert run(yard, source, prelude=f"import json, os, {imports}\n") == ["w"] * 3


def test_errors_options_generators_and_reuse(yard):
    source = """
        from joblib import Parallel, delayed, effective_n_jobs, parallel_config

        with parallel_config(backend="taskyard"):
            tell(effective_n_jobs(-1), Parallel()(delayed(abs)(-n) for n in range(3000)) == list(range(3000)))
            with Parallel(n_jobs=2) as parallel:
                try:
                    parallel(delayed(divmod)(1, n - 3) for n in range(100))
                except ZeroDivisionError:
                    tell(*parallel(delayed(abs)(-n) for n in range(3)))
            tell(*sorted(Parallel(return_as="generator_unordered")(delayed(abs)(-n) for n in range(3))))
        with parallel_config(backend="taskyard", cpus=2, name="wide"):
            tell(*Parallel()([delayed(os.getenv)("TASKYARD_CPUS")]))
        try:
            with parallel_config(backend="taskyard", memory="1G"):
                Parallel()([delayed(abs)(1)])
        except taskyard.BadInput as error:
            tell(str(error).split(".")[0])
    """
    with Program(yard, source) as program:
        told = [program.told() for _ in range(5)]
    assert told == [[2, True], [0, 1, 2], [0, 1, 2], ["2"], ["memory is no option of a call"]]
    assert [job.name for job in yard.client.jobs() if job.ended_at][-1] == "wide"


def test_joblib_calls_may_take_a_context(yard):
    source = """
        from joblib import Parallel, delayed
        model = taskyard.context(max_replicas=1)(load)
        tell(*set(Parallel(backend="taskyard")(delayed(field)(model("a"), "pid") for _ in range(20))))
    """
    assert list(map(str, run(yard, source))) == yard.lines("loads")


def test_writes_to_a_memmap_arrive(yard):
    source = """
        import numpy
        from joblib import Parallel, delayed

        def put(array, index):
            array[index] = 1 + index
            if isinstance(array, numpy.memmap):
                array.flush()

        table = numpy.memmap("table", "int32", "w+", offset=8, shape=(3, 4), order="F")
        views = [(table, 0), (table[1, ::-2], 1), (numpy.asarray(table)[2], 3), (table.copy(), 2)]
        Parallel(backend="taskyard")(delayed(put)(*view) for view in views)
        tell(*table.tolist())
    """
    assert run(yard, source) == [[1, 1, 1, 1], [0, 2, 0, 0], [0, 0, 0, 4]]


def test_runners_are_kept_from_one_parallel_to_the_next(yard):
    source = """
        from joblib import Parallel, delayed, parallel_config
        with parallel_config(backend="taskyard", cpus=2):
            tell(*{Parallel()([delayed(os.getpid)()])[0] for _ in range(3)})
    """
    assert len(run(yard, source)) == 1
