"""A contract for import-linter. Its own `acyclic_siblings` compares whole packages, where this compares modules."""

import graphlib
import itertools

from importlinter import Contract, ContractCheck, fields, output


class NoCycles(Contract):
    ignore_imports = fields.SetField(subfield=fields.StringField(), required=False)

    def check(self, graph, verbose):
        ignored = {tuple(line.split(" -> ")) for line in self.ignore_imports or ()}
        imports = {
            module: {
                other for other in graph.find_modules_directly_imported_by(module) if (module, other) not in ignored
            }
            for module in graph.modules
        }
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        for importer, imported in itertools.pairwise(check.metadata["cycle"]):
            output.print_error(f"{importer} -> {imported}")
