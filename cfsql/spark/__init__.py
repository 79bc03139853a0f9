"""The same queries on Apache Spark. Nothing here imports pyspark until a session is needed.

`Spark` is an engine for a refresh. `build` runs a complete build without passing the ratings through DuckDB, and
`import_results` loads its output into a DuckDB file for serving.
"""

from cfsql.spark.builder import DEFAULT_STORE, build
from cfsql.spark.engine import Spark
from cfsql.spark.importer import import_results
from cfsql.spark.manifest import BuildReport

__all__ = ["DEFAULT_STORE", "BuildReport", "Spark", "build", "import_results"]
