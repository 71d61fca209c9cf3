from tipray.filesystem.location import Location
from tipray.store.relocation import Relocation


def test_path_in_a_project_that_moved_to_an_object_store():
    relocation = Relocation(Location("/home/project/runs/a"), Location.parse("s3://b/p/runs/a"))
    assert relocation.get_moved_path("/home/project/pool/*.npz") == "s3://b/p/pool/*.npz"
    assert relocation.get_moved_path("gs://other/pool.npz") == "gs://other/pool.npz"


def test_move_of_a_format_1_project_is_inferred_from_a_missing_path(tmp_path):
    (tmp_path / "new" / "data").mkdir(parents=True)
    (tmp_path / "new" / "data" / "pool.npz").touch()
    path = f"{tmp_path}/old/data/pool.npz"
    relocation = Relocation.infer(Location(f"{tmp_path}/new/runs/a"), path)
    assert relocation.original == Location(f"{tmp_path}/old/runs/a")
    assert relocation.resolve_path(path) == f"{tmp_path}/new/data/pool.npz"
