//go:build lockstep_never

package inspect

// gorgonia asks for a genproto from before that module was split, which makes imports
// ambiguous in a program that also uses gRPC or etcd. This import is never compiled; it
// keeps a current version in go.mod, where users' modules inherit it.
import _ "google.golang.org/genproto/protobuf/field_mask"
