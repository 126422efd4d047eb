# mmengine reads this file before it resolves a `mmtiny::` path; with no entries it looks in configs/.
Import: []
