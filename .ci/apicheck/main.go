// Apicheck compares Lockstep's public API with its record. Run it through .ci/api.
//
// apidiff's own records are binary and include every dependency. This one is Go declarations, which can be reviewed.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"go/types"
	"io/fs"
	"log"
	"os"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"
)

func main() {
	log.SetFlags(0)
	record := slices.Equal(os.Args[1:], []string{"record"})
	if !record && len(os.Args) > 1 {
		log.Fatal("usage: .ci/api [record]")
	}
	if err := run("../..", "../api.txt", record); err != nil {
		log.Fatal(err)
	}
}

// run checks the module in dir against the file, or brings the file up to date. Neither accepts an incompatible change.
func run(dir, file string, record bool) error {
	now, err := load(dir)
	if err != nil {
		return err
	}
	recorded, err := os.ReadFile(file)
	if err != nil && (!record || !errors.Is(err, fs.ErrNotExist)) {
		return err
	}
	changes, err := now.changesSince(recorded)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(changes.Changes, func(c apidiff.Change) bool { return !c.Compatible }) {
		return fmt.Errorf("%sa released API must never break", changes)
	}
	if !record {
		if len(changes.Changes) > 0 {
			return fmt.Errorf("%srun .ci/api record and commit the result", changes)
		}
		return nil
	}

	text, err := declare(now.public)
	if err != nil || bytes.Equal(text, recorded) {
		return err
	}
	if changes, err = now.changesSince(text); err != nil {
		return fmt.Errorf("the API cannot be recorded; does it mention an unexported or internal name? %w", err)
	} else if len(changes.Changes) > 0 {
		return fmt.Errorf("%sthe record would differ from the API in these ways", changes)
	}
	return os.WriteFile(file, text, 0o644)
}

func load(dir string) (*api, error) {
	roots, err := packages.Load(&packages.Config{
		Dir:  dir,
		Env:  append(os.Environ(), "GOOS=linux", "GOARCH=amd64"),
		Mode: packages.NeedName | packages.NeedFiles | packages.NeedModule | packages.NeedImports | packages.NeedDeps | packages.NeedTypes,
	}, "./...")
	if err != nil {
		return nil, err
	}
	if packages.PrintErrors(roots) > 0 || len(roots) == 0 {
		return nil, fmt.Errorf("the module in %s does not build", dir)
	}
	a := &api{module: roots[0].Module.Path, foreign: map[string]*types.Package{}}
	for p := range packages.Postorder(roots) {
		switch {
		case p.Module == nil || !p.Module.Main:
			a.foreign[p.PkgPath] = p.Types
		case p.Name != "main" && len(p.GoFiles) > 0 && !slices.Contains(strings.Split(p.PkgPath, "/"), "internal"):
			a.public = append(a.public, p.Types)
		}
	}
	return a, nil
}
