package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"slices"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/txtar"
)

// An api is a module as it is now.
type api struct {
	module  string
	public  []*types.Package
	foreign map[string]*types.Package // of other modules and the standard library, by path
}

func (a *api) changesSince(record []byte) (apidiff.Report, error) {
	r := reader{sources: map[string][]byte{}, known: maps.Clone(a.foreign), positions: token.NewFileSet()}
	for _, file := range txtar.Parse(record).Files {
		r.sources[file.Name] = file.Data
	}
	old := &apidiff.Module{Path: a.module}
	for _, path := range slices.Sorted(maps.Keys(r.sources)) {
		p, err := r.Import(path)
		if err != nil {
			return apidiff.Report{}, err
		}
		old.Packages = append(old.Packages, p)
	}
	return apidiff.ModuleChanges(old, &apidiff.Module{Path: a.module, Packages: a.public}), nil
}

// A reader type-checks a record's packages, each once.
type reader struct {
	sources   map[string][]byte
	known     map[string]*types.Package
	positions *token.FileSet
}

func (r reader) Import(path string) (*types.Package, error) {
	if p, ok := r.known[path]; ok {
		return p, nil
	}
	source, ok := r.sources[path]
	if !ok {
		return nil, fmt.Errorf("%s is neither in the record nor a dependency", path)
	}
	file, err := parser.ParseFile(r.positions, path, source, 0)
	if err != nil {
		return nil, err
	}
	config := types.Config{Importer: r, IgnoreFuncBodies: true}
	r.known[path], err = config.Check(path, r.positions, []*ast.File{file}, nil)
	return r.known[path], err
}
